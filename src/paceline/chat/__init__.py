"""Conversations, and the model's own way of writing them down."""

from paceline.chat.messages import Message
from paceline.chat.template import ChatTemplate

__all__ = ["ChatTemplate", "Message"]
