"""What every folder needs: the glossary, pytrees, statuses, semirings and safe arithmetic."""
