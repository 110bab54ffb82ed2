"""What every room shares: frames, geometry, results, errors and the back-end protocol."""
