"""From a log of users and items to each user's best items, with two towers."""
