"""`cache`, in memory and on disk."""
