"""`tune`: propose stacks to the runner, and read its rows, to find the fastest allowed one."""
