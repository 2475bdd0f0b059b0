-- The first half of an upgrade. Version 1 kept in a table what it had last announced. Streams take
-- that over from a message, and the table goes. The secret stays, so that messages which are still
-- in a slot can be read.

IF current_setting('transaction_isolation') NOT LIKE 'read %' THEN
  RAISE invalid_transaction_state USING
    MESSAGE = 'upgrade schema tracking in a transaction that is READ COMMITTED';
END IF;
-- This waits for open migrations. Others queue behind it, so it does not wait long at a time.
PERFORM set_config('lock_timeout', '100ms', true);
FOR try IN 1..300 LOOP
  BEGIN
    LOCK gpool_tracking.tables, gpool_tracking.departures;
    EXIT;
  EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    IF try = 300 THEN
      RAISE lock_not_available USING MESSAGE =
        'cannot upgrade schema tracking while a migration is open: run this again when it has ended';
    END IF;
    PERFORM pg_sleep(0.1);
  END;
END LOOP;
PERFORM set_config('lock_timeout', patience, true);

SELECT coalesce(jsonb_object_agg(relid, description), '{}') INTO baseline
FROM gpool_tracking.tables WHERE description -> 'publications' <> '{}';
SELECT coalesce(jsonb_agg(name), '[]') INTO past_names FROM (
  SELECT jsonb_build_array(publication, schema_name, table_name) FROM gpool_tracking.departures
  UNION SELECT jsonb_build_array(pub, description -> 'schema', description -> 'table')
  FROM gpool_tracking.tables, jsonb_object_keys(description -> 'publications') pub) names(name);

DROP EVENT TRIGGER gpool_tracking_end;
DROP EVENT TRIGGER gpool_tracking_drop;
DROP EVENT TRIGGER gpool_tracking_rewrite;
DROP EVENT TRIGGER gpool_tracking_start;
DROP TABLE gpool_tracking.tables, gpool_tracking.departures;
-- `on_ddl` is replaced in place, because a running command may be about to call it by its OID.
EXECUTE (
  SELECT 'DROP FUNCTION ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc
  WHERE pronamespace = 'gpool_tracking'::regnamespace AND proname <> 'on_ddl');
