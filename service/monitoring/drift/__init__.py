"""Whether live traffic is flagged more often than chance allows."""
