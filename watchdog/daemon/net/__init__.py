"""The daemon's sockets: the mesh to other daemons, and the Unix socket for hooks and commands."""
