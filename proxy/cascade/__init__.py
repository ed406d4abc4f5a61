"""Works out what a DELETE would remove."""
