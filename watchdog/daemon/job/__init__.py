"""One job on this node, and the requests that it sends to the job's other nodes."""
