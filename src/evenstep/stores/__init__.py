"""Object stores, such as S3, through obstore."""

from evenstep.stores.client import StoreError
from evenstep.stores.url import Url, check_url, is_url

__all__ = ["StoreError", "Url", "check_url", "is_url"]
