"""Cache scopes, which keep clients from reusing, and so from learning, each other's prompts."""

import hashlib
import json


def cache_scope(tenant: str, cache_salt: str | None) -> str:
    """The scope of a request: a digest of its tenant and its salt, or "" if it has neither.

    A tenant is any string that stands for an API key. The digest is written into cache files, so it
    must not change between releases.
    """
    if not tenant and not cache_salt:
        return ""
    return hashlib.sha256(json.dumps([tenant, cache_salt or ""]).encode()).hexdigest()[:32]
