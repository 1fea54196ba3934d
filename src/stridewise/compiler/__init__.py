"""From a function to an executable: the passes that need no device, and the caches."""
