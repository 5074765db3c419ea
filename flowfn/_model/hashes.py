"""The hash of every step's key. `hashlib` would load OpenSSL, and then give this same class."""

try:
    from _blake2 import blake2b
except ImportError:
    from hashlib import blake2b

__all__ = ["blake2b"]
