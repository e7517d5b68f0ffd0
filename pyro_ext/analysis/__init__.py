"""Judging, summarising, exporting and plotting a posterior."""
