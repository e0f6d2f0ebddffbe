"""`report`: the page of any finished command."""
