"""The agreement of a job's nodes on a restart, and the history that a requeued job takes with it."""
