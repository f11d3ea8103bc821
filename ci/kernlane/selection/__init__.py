"""What each test depended on in an earlier run, and so which tests a change can affect."""
