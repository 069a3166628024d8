"""The main loop: it assigns processes to jobs, samples them, runs the judge and starts the actions."""
