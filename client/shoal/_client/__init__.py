"""The clients, and `serve`, which starts a server for one."""
