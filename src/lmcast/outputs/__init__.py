"""Writing what users ask for, so that nothing of theirs is lost or shown to others."""
