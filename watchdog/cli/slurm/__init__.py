"""The parts of `meshdog requeue`."""
