-- Schema tracking for gpool, version 1.
--
-- Event triggers describe each change to a published table in a transactional logical message,
-- which puts the change in order with the table's rows. `tables` keeps the description that was
-- last announced, so that a message can carry both the old one and the new.
--
-- Invariants:
--
-- * A row of `tables` is locked before its table is announced. So for each table, every message
--   begins where the one committed before it ended.
-- * No two tables are announced under one name at once, even if some changes were missed.
-- * No error or long wait here reaches the application. If a change cannot be announced, its
--   tables are marked as doubtful instead, and the subscriber catches up and loads them.
-- * Only the owner can sign a message.

CREATE SCHEMA gpool_tracking;
COMMENT ON SCHEMA gpool_tracking IS 'gpool schema tracking, version 1';

-- No publication can include a materialized view, not even one FOR ALL TABLES.
CREATE MATERIALIZED VIEW gpool_tracking.installation AS
SELECT uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()) AS inner_key,
  uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()) AS outer_key,
  1 + floor(random() * 4294967295)::int8 AS id,
  pg_current_wal_insert_lsn() AS lsn;

CREATE TABLE gpool_tracking.tables (
  relid oid PRIMARY KEY,
  partitions oid[] NOT NULL DEFAULT '{}',
  description jsonb
);
CREATE INDEX ON gpool_tracking.tables (relid) WHERE partitions <> '{}';
CREATE UNIQUE INDEX ON gpool_tracking.tables ((description ->> 'schema'), (description ->> 'table'));

-- The names that each publication once had a table under.
CREATE TABLE gpool_tracking.departures (
  publication name,
  schema_name name,
  table_name name,
  PRIMARY KEY (publication, schema_name, table_name)
);

CREATE FUNCTION gpool_tracking.emit(payload jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  body bytea := convert_to(
    (payload || jsonb_build_object('version', 1, 'xid', pg_current_xact_id()::text))::text, 'UTF8');
BEGIN
  PERFORM pg_logical_emit_message(
    true, 'gpool.schema', sha256(outer_key || sha256(inner_key || body)) || body)
  FROM gpool_tracking.installation;
  -- The server sorts a message by where it ends and a row by where it begins. So the next row can
  -- tie with it, and then comes first if it is in another subtransaction. This keeps them apart.
  PERFORM pg_logical_emit_message(true, 'gpool.schema', '');
END $$;

-- include describing.sql

-- Replaces one table's description, and tells the subscribers.
CREATE FUNCTION gpool_tracking.report(rel oid, was jsonb, has jsonb, created oid[], rewritten bool)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  parts oid[] := ARRAY(SELECT jsonb_array_elements_text(has -> 'partitions')::oid);
BEGIN
  IF has IS NULL THEN
    DELETE FROM gpool_tracking.tables WHERE relid = rel;
  ELSE
    UPDATE gpool_tracking.tables SET description = has, partitions = parts WHERE relid = rel;
  END IF;
  IF was IS NOT DISTINCT FROM has AND (has IS NULL OR NOT rewritten) THEN
    RETURN;
  END IF;
  INSERT INTO gpool_tracking.departures
  SELECT pub, was ->> 'schema', was ->> 'table' FROM jsonb_object_keys(was -> 'publications') pub
  WHERE has IS NULL OR NOT has -> 'publications' ? pub
    OR (has -> 'schema', has -> 'table') <> (was -> 'schema', was -> 'table')
  ON CONFLICT DO NOTHING;
  PERFORM gpool_tracking.emit(jsonb_build_object(
    'table', rel::int8, 'old', was, 'new', has,
    'exists', EXISTS (SELECT FROM pg_class WHERE oid = rel),
    'created', created::int8[],
    'rewritten', rewritten,
    'filled', ARRAY(
      SELECT DISTINCT attname FROM pg_attribute
      WHERE was -> 'columns' <> has -> 'columns' AND attrelid = ANY (rel || parts)
        AND atthasmissing)));
END $$;

-- `created` are tables that were just made empty, and `rewritten` had their rows computed anew.
CREATE FUNCTION gpool_tracking.announce(rels oid[], created oid[], rewritten oid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  rel oid;
  was jsonb;
  has jsonb;
  usurped record;
BEGIN
  -- Dropped tables come first, since another may have taken over a name.
  FOR rel IN
    SELECT r FROM unnest(rels) r GROUP BY r ORDER BY EXISTS (SELECT FROM pg_class WHERE oid = r), r
  LOOP
    SELECT (SELECT description FROM gpool_tracking.tables WHERE relid = rel),
      gpool_tracking.describe(rel) INTO was, has;
    -- Under an older snapshot neither can be trusted. The lock below fails if they are stale.
    CONTINUE WHEN was IS NOT DISTINCT FROM has AND (has IS NULL OR rel <> ALL (rewritten))
      AND current_setting('transaction_isolation') LIKE 'read %';

    INSERT INTO gpool_tracking.tables AS t (relid) VALUES (rel)
    ON CONFLICT (relid) DO UPDATE SET relid = t.relid RETURNING description INTO was;
    has := gpool_tracking.describe(rel);  -- The wait for that lock may have changed it.
    -- A table whose own change was missed may still be known by this name. It leaves the
    -- stream, and comes back under its present name if it has one.
    SELECT relid, description INTO usurped FROM gpool_tracking.tables
    WHERE description ->> 'schema' = has ->> 'schema' AND description ->> 'table' = has ->> 'table'
      AND relid <> rel FOR UPDATE;
    IF usurped.relid IS NOT NULL THEN
      PERFORM gpool_tracking.report(usurped.relid, usurped.description, NULL, '{}', false);
    END IF;
    PERFORM gpool_tracking.report(rel, was, has, created, rel = ANY (rewritten));
    IF usurped.relid IS NOT NULL THEN
      PERFORM gpool_tracking.announce(ARRAY[usurped.relid], '{}', '{}');
    END IF;
  END LOOP;
END $$;

CREATE FUNCTION gpool_tracking.every_table() RETURNS oid[] LANGUAGE sql STABLE AS $$
  SELECT ARRAY(
    SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p'
    UNION SELECT relid FROM gpool_tracking.tables)
$$;

-- The tables that a command may have changed, given the relations and types that it names.
CREATE FUNCTION gpool_tracking.affected(rels oid[], types oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  rels := rels || gpool_tracking.descendants(rels);
  RETURN rels || gpool_tracking.ancestors(rels)
    -- A partition that was detached or dropped is no longer related to its old parent.
    || ARRAY(SELECT relid FROM gpool_tracking.tables WHERE partitions <> '{}' AND partitions && rels)
    || ARRAY(SELECT unnest(partitions) FROM gpool_tracking.tables WHERE relid = ANY (rels))
    || ARRAY(
      WITH RECURSIVE users(type, rel) AS (
        SELECT unnest(types || ARRAY(SELECT reltype FROM pg_class WHERE oid = ANY (rels))), 0::oid
        UNION
        SELECT coalesce(c.reltype, d.objid), coalesce(c.oid, 0) FROM users
        JOIN pg_depend d ON d.refclassid = 'pg_type'::regclass AND d.refobjid = users.type
          AND d.classid IN ('pg_type'::regclass, 'pg_class'::regclass)
        LEFT JOIN pg_class c ON d.classid = 'pg_class'::regclass AND c.oid = d.objid)
      SELECT rel FROM users WHERE rel <> 0);
END $$;

-- One command can fire several triggers. The earlier ones leave notes for the last, in settings
-- that end with the transaction.
CREATE FUNCTION gpool_tracking.noted(what text) RETURNS oid[] LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce(nullif(current_setting('gpool_tracking.' || what, true), ''), '{}');
END $$;

CREATE FUNCTION gpool_tracking.note(what text, rels oid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM set_config('gpool_tracking.' || what, rels::text, true);
END $$;

CREATE FUNCTION gpool_tracking.on_ddl() RETURNS event_trigger LANGUAGE plpgsql
SECURITY DEFINER SET lock_timeout = '200ms' AS $$
DECLARE
  rels oid[];
  types oid[];
  schemas oid[];
  created oid[];
  rewritten oid[];
  everything bool;
  doubtful oid[];
BEGIN
  IF tg_event = 'ddl_command_start' THEN
    -- The new table's rows will come before its announcement. This tells them from all others.
    IF EXISTS (SELECT FROM pg_publication WHERE puballtables)
      OR EXISTS (SELECT FROM pg_depend WHERE classid = to_regclass('pg_publication_namespace'))
    THEN
      PERFORM gpool_tracking.emit(jsonb_build_object('existing', ARRAY(
        SELECT oid::int8 FROM pg_class
        WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p')));
    END IF;
  ELSIF tg_event = 'table_rewrite' THEN
    PERFORM gpool_tracking.note(
      'rewritten', gpool_tracking.noted('rewritten') || pg_event_trigger_table_rewrite_oid());
  ELSIF tg_event = 'sql_drop' THEN
    PERFORM gpool_tracking.note('dropped', gpool_tracking.noted('dropped') || ARRAY(
      SELECT objid FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary
        AND object_type IN ('table', 'table column', 'foreign table', 'composite type column')
      UNION
      SELECT c.oid FROM pg_event_trigger_dropped_objects() d
      JOIN pg_namespace n ON n.nspname = d.address_names[1]::name
      JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = d.address_names[2]::name
      WHERE d.object_type = 'publication relation'
      UNION
      SELECT relid FROM gpool_tracking.tables WHERE EXISTS (
        SELECT FROM pg_event_trigger_dropped_objects()
        WHERE object_type IN ('publication', 'publication namespace'))));
  ELSE
    SELECT coalesce(array_agg(objid) FILTER (WHERE classid = 'pg_class'::regclass
        AND object_type NOT IN ('index', 'sequence', 'view', 'materialized view')), '{}'),
      array_agg(objid) FILTER (WHERE classid = 'pg_type'::regclass),
      array_agg(objid) FILTER (WHERE command_tag = 'ALTER SCHEMA'),
      coalesce(array_agg(objid) FILTER (WHERE command_tag = 'CREATE TABLE'), '{}'),
      bool_or(object_type IN ('publication', 'publication namespace'))
    INTO rels, types, schemas, created, everything
    FROM pg_event_trigger_ddl_commands()
    WHERE schema_name IS DISTINCT FROM 'pg_temp' AND command_tag <> 'COMMENT';
    rewritten := gpool_tracking.noted('rewritten');
    rels := rels || gpool_tracking.noted('dropped');
    PERFORM gpool_tracking.note('rewritten', '{}'), gpool_tracking.note('dropped', '{}');
    IF tg_tag = 'ALTER PUBLICATION' THEN
      rels := rels || ARRAY(
        SELECT prrelid FROM pg_event_trigger_ddl_commands() d JOIN pg_publication_rel r
          ON d.classid = 'pg_publication_rel'::regclass AND r.oid = d.objid);
    END IF;
    IF schemas IS NOT NULL THEN
      -- This command cannot see a table that an open transaction has put into the schema.
      PERFORM pg_advisory_xact_lock(hashtext('gpool schema'), s::int) FROM unnest(schemas) s;
      rels := rels || ARRAY(
        SELECT oid FROM pg_class WHERE relnamespace = ANY (schemas) AND relkind IN ('r', 'p'));
    END IF;
    IF everything OR rels <> '{}' OR types IS NOT NULL THEN
      doubtful := CASE WHEN everything THEN gpool_tracking.every_table()
        ELSE gpool_tracking.affected(rels || rewritten, types) END;
      PERFORM pg_advisory_xact_lock_shared(hashtext('gpool schema'), relnamespace::int)
      FROM pg_class WHERE oid = ANY (rels);
      PERFORM gpool_tracking.announce(
        doubtful, created, rewritten || gpool_tracking.ancestors(rewritten));
    END IF;
  END IF;
EXCEPTION WHEN OTHERS THEN
  BEGIN
    -- NULL stands for every table, when it is not even known which are affected.
    PERFORM gpool_tracking.emit(jsonb_build_object('doubtful', doubtful::int8[]));
  EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'gpool cannot tell its subscribers of this change: %', SQLERRM;
  END;
END $$;

-- The rest is for subscribers. NULL stands for every table.

-- Announces whatever the triggers have missed.
CREATE FUNCTION gpool_tracking.catch_up(rels oid[]) RETURNS void LANGUAGE sql
SECURITY DEFINER SET lock_timeout = '200ms' AS $$
  SELECT gpool_tracking.announce(coalesce(rels, gpool_tracking.every_table()), '{}', '{}')
  WHERE current_setting('transaction_isolation') = 'read committed'  -- Or it would lock every row.
$$;

CREATE FUNCTION gpool_tracking.last_announced(rels oid[]) RETURNS numeric LANGUAGE sql STABLE
SECURITY DEFINER AS $$
  SELECT CASE WHEN bool_or(description IS DISTINCT FROM gpool_tracking.describe(rel)) THEN NULL
    ELSE coalesce(sum(hashtextextended(t.xmin::text, relid::int8)), 0) END
  FROM unnest(coalesce(rels, gpool_tracking.every_table())) rel
  LEFT JOIN gpool_tracking.tables t ON relid = rel
$$;

-- A role that may replicate can read every change anyway. Others need a grant on the view.
CREATE FUNCTION gpool_tracking.secret() RETURNS SETOF gpool_tracking.installation LANGUAGE sql
SECURITY DEFINER AS $$
  SELECT * FROM gpool_tracking.installation
  WHERE has_table_privilege(session_user, 'gpool_tracking.installation', 'SELECT')
    OR (SELECT rolreplication FROM pg_roles WHERE rolname = session_user)
$$;

DO $$
DECLARE
  command text;
BEGIN
  FOR command IN
    -- The other functions are called only by these, and run with the same settings. The planner
    -- has no reason to scan a catalog here, to compile a query, or to plan one twice.
    SELECT format('ALTER FUNCTION %s SET search_path = pg_catalog, pg_temp SET jit = off '
      'SET enable_seqscan = off SET plan_cache_mode = force_generic_plan '
      'SET quote_all_identifiers = off', oid::regprocedure)
    FROM pg_proc WHERE pronamespace = 'gpool_tracking'::regnamespace AND prosecdef
    UNION ALL
    -- Default privileges may have granted any of this to anyone.
    SELECT format('REVOKE ALL ON %s gpool_tracking FROM %s', objects, grantee)
    FROM unnest(ARRAY['SCHEMA', 'ALL TABLES IN SCHEMA', 'ALL FUNCTIONS IN SCHEMA']) objects, (
      SELECT 'PUBLIC' UNION SELECT grantee::regrole::text
      FROM pg_default_acl, aclexplode(defaclacl) WHERE grantee NOT IN (0, defaclrole)
        AND pg_get_userbyid(defaclrole) = current_user) grantees(grantee)
  LOOP
    EXECUTE command;
  END LOOP;
END $$;
GRANT USAGE ON SCHEMA gpool_tracking TO PUBLIC;
GRANT SELECT ON gpool_tracking.departures TO PUBLIC;
GRANT EXECUTE ON FUNCTION gpool_tracking.catch_up, gpool_tracking.last_announced,
  gpool_tracking.secret TO PUBLIC;

INSERT INTO gpool_tracking.tables
SELECT rel, ARRAY(SELECT jsonb_array_elements_text(has -> 'partitions')::oid), has
FROM unnest(gpool_tracking.every_table()) rel, gpool_tracking.describe(rel) has
WHERE has IS NOT NULL;

-- ALWAYS, because session_replication_role = replica would otherwise silence them.
CREATE EVENT TRIGGER gpool_tracking_start ON ddl_command_start
  WHEN TAG IN ('CREATE TABLE AS', 'SELECT INTO') EXECUTE FUNCTION gpool_tracking.on_ddl();
ALTER EVENT TRIGGER gpool_tracking_start ENABLE ALWAYS;
CREATE EVENT TRIGGER gpool_tracking_rewrite ON table_rewrite
  EXECUTE FUNCTION gpool_tracking.on_ddl();
ALTER EVENT TRIGGER gpool_tracking_rewrite ENABLE ALWAYS;
CREATE EVENT TRIGGER gpool_tracking_drop ON sql_drop EXECUTE FUNCTION gpool_tracking.on_ddl();
ALTER EVENT TRIGGER gpool_tracking_drop ENABLE ALWAYS;
CREATE EVENT TRIGGER gpool_tracking_end ON ddl_command_end
  EXECUTE FUNCTION gpool_tracking.on_ddl();
ALTER EVENT TRIGGER gpool_tracking_end ENABLE ALWAYS;
