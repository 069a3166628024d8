"""Helpers that know nothing of jobs: tasks, threads, files, errors and systemd notifications."""
