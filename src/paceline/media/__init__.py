"""Images and audio as users give them, and as a projector takes them."""
