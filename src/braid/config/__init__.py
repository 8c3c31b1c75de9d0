"""The values that users pass in and get back: options, sampling parameters and results."""
