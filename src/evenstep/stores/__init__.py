"""Object stores, such as S3, through obstore."""
