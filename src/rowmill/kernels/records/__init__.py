"""Reading Python records natively."""
