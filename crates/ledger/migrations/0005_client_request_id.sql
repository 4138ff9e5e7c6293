-- The request's `x-request-id` header.
ALTER TABLE requests ADD COLUMN client_request_id TEXT;
