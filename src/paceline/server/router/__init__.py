"""Serving several models on one port, each in a process of its own.

- `catalog` knows the models by name, and the settings of each.
- `pool` starts and stops their processes, within the limits on their number and memory.
- `process` is the router's handle on one process, which runs `worker`: the usual server, on a
  private socket.
- `dispatch` finds the model that a request names, and `proxy` forwards it to that process.
- `routes` has the router's own routes, and `service` the state that all routes share.
- `app` puts these together.
"""
