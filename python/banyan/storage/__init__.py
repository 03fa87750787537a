"""What outlives the server: files, batches and responses, in a data folder that replicas on one host may share."""
