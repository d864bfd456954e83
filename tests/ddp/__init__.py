"""Cases that run on two processes. Each ``case_*(folder)`` here runs on both ranks and asserts for itself."""
