-- A dump of a store of schema version 1: b continues a, which has been deleted. Never edit it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE items (
    response_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    id TEXT,  -- NULL if the client chose it
    body BLOB NOT NULL,
    PRIMARY KEY (response_id, position)
);
INSERT INTO "items" VALUES('a',0,NULL,X'613F');
INSERT INTO "items" VALUES('a',1,'msg_a',X'6121');
INSERT INTO "items" VALUES('b',0,NULL,X'623F');
INSERT INTO "items" VALUES('b',1,'msg_b',X'6221');
CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    previous_id TEXT,
    stored_at REAL,  -- NULL once it is only the history of later responses
    cache_salt TEXT,
    input_count INTEGER NOT NULL,  -- the rest of its items are its output
    item_bytes INTEGER NOT NULL,
    history_bytes INTEGER NOT NULL,  -- of its items, and those of all earlier responses
    body BLOB  -- NULL when stored_at is
);
INSERT INTO "responses" VALUES('a',NULL,NULL,NULL,1,484,484,NULL);
INSERT INTO "responses" VALUES('b','a',0.0,NULL,1,484,968,X'62');
CREATE TABLE size(bytes);
INSERT INTO "size" VALUES(969);
CREATE INDEX responses_by_previous ON responses (previous_id);
CREATE INDEX responses_by_age ON responses (stored_at) WHERE stored_at IS NOT NULL;
CREATE INDEX items_by_id ON items (id) WHERE id IS NOT NULL;
COMMIT;
