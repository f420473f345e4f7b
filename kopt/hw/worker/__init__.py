"""Worker processes: the fork server, channels, messages and the sandbox."""
