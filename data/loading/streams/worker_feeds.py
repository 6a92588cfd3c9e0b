from data.loading.streams.split_feed import SplitFeed

__all__ = ["SplitFeed"]
