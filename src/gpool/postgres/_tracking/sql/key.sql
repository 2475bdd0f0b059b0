-- Schema tracking for gpool, version 2. It has no tables, because a table would be published by
-- FOR ALL TABLES, be dumped, and make migrations wait for each other. What must be kept is in
-- materialized views, which are crash-safe and reach standbys, and are in no publication or dump.

CREATE SCHEMA gpool_tracking;

-- The secret that signs messages. A refresh keeps it, unless the view was empty.
CREATE FUNCTION gpool_tracking.next_installation()
RETURNS TABLE (inner_key bytea, outer_key bytea, id int8, lsn pg_lsn) LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY TABLE gpool_tracking.installation;
  IF NOT FOUND THEN
    RETURN QUERY SELECT uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()),
      uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()),
      1 + floor(random() * 4294967295)::int8, pg_current_wal_insert_lsn();
  END IF;
END $$;

CREATE MATERIALIZED VIEW gpool_tracking.installation AS
SELECT * FROM gpool_tracking.next_installation() WITH NO DATA;
