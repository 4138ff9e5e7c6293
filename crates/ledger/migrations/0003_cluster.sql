-- What several gateways on one database need, and what the dashboard looks back on.

-- Join tokens are derived from it, so any gateway knows the machines that another launched.
ALTER TABLE deployment ADD COLUMN secret TEXT;

-- The row of `machines` that a rental is billed under now, once its price has changed.
ALTER TABLE rentals ADD COLUMN bill TEXT;

-- One row. Its holder is the active gateway, and raises `beat` every second.
CREATE TABLE lease (
    singleton BIGINT PRIMARY KEY,
    holder TEXT,
    url TEXT,
    term BIGINT NOT NULL,
    beat BIGINT NOT NULL
);
INSERT INTO lease (singleton, term, beat) VALUES (1, 0, 0);

CREATE TABLE decisions (
    made_at BIGINT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    reason TEXT NOT NULL,
    PRIMARY KEY (made_at, action, subject)
);
