"""Start child processes in private folders, and leave none behind."""
