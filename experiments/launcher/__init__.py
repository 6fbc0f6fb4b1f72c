"""Running a Flower app on a SuperLink of our own."""
