"""What every folder needs: pytrees, statuses, semirings, safe arithmetic and padding."""
