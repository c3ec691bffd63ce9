"""`ddw inspect`: what the user's files hold, and what a run would do with them."""
