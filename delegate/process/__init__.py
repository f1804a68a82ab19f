"""Living inside someone else's process: its signals, its forks and its exit."""
