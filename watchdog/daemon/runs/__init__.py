"""Recording where each attempt's time goes, and storing that for `meshdog report`."""
