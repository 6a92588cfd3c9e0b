from concern.digests import digest

__all__ = ["digest"]
