"""The hook's part in saving at one step: all that `should_save()` does beyond counting its calls."""
