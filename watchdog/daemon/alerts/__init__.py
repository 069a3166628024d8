"""Sends incidents to webhooks and commands: from one node of the job, and without ever delaying a kill."""
