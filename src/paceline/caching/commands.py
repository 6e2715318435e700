"""What users may do to conversations by hand. Each needs the slots that it touches to be idle."""

from paceline.caching.cache import PromptCache
from paceline.caching.conversation import Saved, Slot
from paceline.errors import CacheError, OptionError


def save_key(cache: PromptCache, key: str) -> int:
    """Write a conversation's file now, and count its tokens."""
    if not (disk := cache.store.disk):
        raise OptionError("Saving a conversation needs a prompt_cache_dir.")
    for slot in cache.holding(key):
        disk.write(cache.slots.capture(slot))
        slot.is_due_on_disk = False
        return len(slot.tokens)
    for stored in cache.store.conversations():
        if stored.key == key:
            if isinstance(stored, Saved):  # its own write may have failed
                disk.write(stored)
            return len(stored.tokens)
    raise CacheError(f"There is no conversation with the key {key!r:.80}.")


def discard_key(cache: PromptCache, key: str) -> bool:
    slots = [slot for slot in cache.slots.idle if slot.last_key == key]
    for slot in slots:
        cache.slots.empty(slot)
    return bool(cache.store.remove(lambda stored: stored.key == key) or slots)


def restore_slot(cache: PromptCache, slot: Slot, saved: Saved) -> None:
    """If libllama refuses the state, the slot gets its own back."""
    earlier = cache.slots.capture(slot)
    try:
        if len(saved.tokens):
            cache.replace(slot, saved)
        else:
            cache.store.keep(slot)
            cache.slots.empty(slot)
    except CacheError:
        if len(earlier.tokens):
            cache.slots.restore(earlier, slot)
        raise
    slot.key = None  # the key's own conversation may have gone on since
    slot.is_due_in_ram = slot.is_due_on_disk = len(slot.tokens) > 0
    cache.slots.idle.sort(key=lambda idle: idle is slot)
    cache.store.fit_budget()


def erase_slot(cache: PromptCache, slot: Slot) -> int:
    """Its stored copies and earlier turns go too, or the next request would bring them back."""
    count = len(slot.tokens)
    cache.store.remove(slot.supersedes)
    cache.slots.empty(slot)
    return count
