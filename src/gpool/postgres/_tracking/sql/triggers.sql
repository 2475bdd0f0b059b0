-- The event triggers describe each change to a published table in a transactional logical
-- message, which puts the change in order with the table's rows.
--
-- They keep no state and lock nothing that another migration could want. They still know both
-- sides of a change: `on_ddl` is STABLE, so it sees the catalog as it was when the command began,
-- and the VOLATILE functions that it calls see the catalog as the command left it. Either view
-- can lack what another transaction has done meanwhile. So each message carries both snapshots,
-- and the subscriber works out whether to believe it.

-- The secret, or NULLs in a copy that was restored without it. Rolling back gives up the lock
-- that reading takes.
CREATE FUNCTION gpool_tracking.keys(OUT inner_key bytea, OUT outer_key bytea)
LANGUAGE plpgsql AS $$
BEGIN
  SELECT i.inner_key, i.outer_key INTO inner_key, outer_key FROM gpool_tracking.installation i;
  RAISE no_data_found;
EXCEPTION WHEN no_data_found OR object_not_in_prerequisite_state THEN
END $$;

CREATE FUNCTION gpool_tracking.emit(VARIADIC messages jsonb[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  k record := gpool_tracking.keys();
  message jsonb;
  body bytea;
BEGIN
  FOREACH message IN ARRAY messages LOOP
    body := convert_to(
      (message || jsonb_build_object('version', 2, 'xid', pg_current_xact_id()::text))::text, 'UTF8');
    PERFORM pg_logical_emit_message(true, 'gpool.schema',
      coalesce(sha256(k.outer_key || sha256(k.inner_key || body)), '') || body);
    -- The server sorts a message by where it ends and a row by where it begins. So the next row
    -- can tie with it, and then comes first if it is in another subtransaction. This keeps them
    -- apart.
    PERFORM pg_logical_emit_message(true, 'gpool.schema', '');
  END LOOP;
END $$;

-- A command on a partitioned table names only that table, and one on a publication may name no
-- table at all. Describing every table that might have changed would be slow. So the triggers
-- first compare *marks*: each is an OID, followed by text that differs if that object has changed.

-- A command changes a table's descendants only by adding or removing them, or along with the
-- table's own columns, indexes or schema. A row of the catalog moves whenever it is changed.
CREATE FUNCTION gpool_tracking.family_marks(rels oid[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT member || ' ' || version FROM (
      SELECT oid, hashtextextended(concat(oid, relnamespace,
        ARRAY(SELECT ctid FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY 1),
        ARRAY(SELECT ctid FROM pg_index WHERE indrelid = c.oid ORDER BY 1)), 0)::text
      FROM pg_class c WHERE oid = ANY (rels) AND relhassubclass OFFSET 0
    ) head(rel, version), unnest(gpool_tracking.descendants(ARRAY[rel]) || ARRAY(
      SELECT inhrelid FROM pg_inherits WHERE inhparent = rel AND inhdetachpending)) member);
END $$;

-- The OID is that of a listed table, or of a listed schema.
CREATE FUNCTION gpool_tracking.publication_marks() RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT concat(member, ' ', version, how) FROM (
      SELECT oid, concat(oid, pubname, pubviaroot, to_jsonb(p) ->> 'pubgencols')
      FROM pg_publication p OFFSET 0
    ) p(pub, how) JOIN (
      SELECT prpubid, prrelid, oid FROM pg_publication_rel
      UNION ALL SELECT pub, nsp, NULL FROM gpool_tracking.published_schemas()
    ) listed(pub, member, version) USING (pub));
END $$;

CREATE FUNCTION gpool_tracking.differing(earlier text[], later text[]) RETURNS oid[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT DISTINCT split_part(mark, ' ', 1)::oid FROM (
      (SELECT unnest(earlier) EXCEPT SELECT unnest(later))
      UNION ALL (SELECT unnest(later) EXCEPT SELECT unnest(earlier))) marks(mark));
END $$;

-- The tables with a column that is made of one of these types.
CREATE FUNCTION gpool_tracking.users(types oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE users(type, rel) AS (
      SELECT unnest(types), 0::oid
      UNION
      SELECT coalesce(c.reltype, d.objid), coalesce(c.oid, 0) FROM users
      JOIN pg_depend d ON d.refclassid = 'pg_type'::regclass AND d.refobjid = users.type
        AND d.classid IN ('pg_type'::regclass, 'pg_class'::regclass)
      LEFT JOIN pg_class c ON d.classid = 'pg_class'::regclass AND c.oid = d.objid)
    SELECT rel FROM users WHERE rel <> 0);
END $$;

-- This and the next are VOLATILE, so they see what the command has done.
CREATE FUNCTION gpool_tracking.changed_since(family text[], listings text[], named oid[])
RETURNS oid[] LANGUAGE plpgsql VOLATILE AS $$
DECLARE
  rels oid[] := '{}';
BEGIN
  IF listings IS NOT NULL THEN
    rels := gpool_tracking.differing(listings, gpool_tracking.publication_marks());
    rels := rels || gpool_tracking.tables_in(rels);
    rels := rels || gpool_tracking.descendants(rels);
  END IF;
  rels := rels || named || gpool_tracking.differing(family, gpool_tracking.family_marks(named));
  RETURN rels || gpool_tracking.ancestors(rels);
END $$;

-- The messages about `rels`. `was` has their earlier descriptions and `was_seen` its snapshot, or
-- both are NULL. Tables in `always` are announced even if they look as they did.
CREATE FUNCTION gpool_tracking.announcements(
  rels oid[], always oid[], created oid[], was jsonb, was_seen text
) RETURNS jsonb[] LANGUAGE plpgsql VOLATILE AS $$
DECLARE
  messages jsonb[];
BEGIN
  -- One statement, so that the snapshot is the one that the descriptions were read with.
  WITH sides(rel, old, new) AS MATERIALIZED (
    SELECT key::oid, o.value, n.value FROM jsonb_each(was) o
    FULL JOIN jsonb_each(gpool_tracking.descriptions(rels, NULL)) n USING (key)
    FULL JOIN (SELECT DISTINCT unnest(rels)::text WHERE was IS NULL) asked(key) USING (key))
  SELECT array_agg(
    jsonb_build_object('table', rel::int8, 'new', new, 'seen', pg_current_snapshot()::text)
    || CASE WHEN was IS NULL THEN '{}' ELSE jsonb_build_object(
      'old', old,
      'old_seen', was_seen,
      'created', ARRAY(
        SELECT oid::int8 FROM pg_class WHERE oid = ANY (created) AND relpersistence = 'p'
          AND rel = ANY (oid || gpool_tracking.ancestors(ARRAY[oid]))),
      'filled', CASE WHEN old -> 'columns' <> new -> 'columns' THEN gpool_tracking.fills(rel, ARRAY(
        SELECT (c ->> 0)::int2 FROM jsonb_array_elements(old -> 'columns') c)) ELSE '{}' END) END
    -- Tables that have gone come first, since another may have taken over a name.
    ORDER BY new IS NOT NULL, rel)
  INTO messages FROM sides WHERE old IS DISTINCT FROM new OR rel = ANY (always);
  RETURN coalesce(messages, '{}');
END $$;

-- A table that another open transaction is giving one of these types cannot be seen from here.
-- So subscribers are also told what has changed in the types themselves.
CREATE FUNCTION gpool_tracking.respelled(types oid[], was jsonb) RETURNS jsonb[]
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
  RETURN ARRAY(
    SELECT jsonb_build_object('respelled', jsonb_object_agg(key, value))
    FROM jsonb_each(gpool_tracking.spelling(types)) WHERE value <> was -> key HAVING count(*) > 0);
END $$;

-- A sender remembers which tables it leaves out. When a partitioned table moves into a published
-- schema, PostgreSQL fails to make it forget the partitions, and their rows never come. Creating a
-- publication (up to 17) or a schema (from 16) makes it forget everything, even if that is undone.
CREATE FUNCTION gpool_tracking.refresh_senders() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM gpool_tracking.published_schemas() WHERE nsp <> 0) THEN
    EXECUTE format('CREATE PUBLICATION %1$I; CREATE SCHEMA %1$I', 'gpool_' || gen_random_uuid());
    RAISE no_data_found;
  END IF;
EXCEPTION WHEN no_data_found THEN
END $$;

CREATE FUNCTION gpool_tracking.schema_of(rel oid) RETURNS oid LANGUAGE plpgsql VOLATILE AS $$
BEGIN
  RETURN (SELECT relnamespace FROM pg_class WHERE oid = rel);
END $$;

CREATE OR REPLACE FUNCTION gpool_tracking.on_ddl() RETURNS event_trigger LANGUAGE plpgsql STABLE
SECURITY DEFINER AS $$
DECLARE
  named oid[] := '{}';
  types oid[];
  schemas oid[];
  extensions oid[];
  created oid[];
  publishing bool;
  rewritten oid[];
  rels oid[];
  messages jsonb[] := '{}';
BEGIN
  IF tg_event = 'table_rewrite' THEN
    rels := ARRAY[pg_event_trigger_table_rewrite_oid()];
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = rels[1] AND relpersistence = 't') THEN
      -- Unlike a query, the built-in function sees a partition that is newer than the snapshot.
      rels := rels || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(rels[1]));
      PERFORM gpool_tracking.emit(jsonb_build_object('rewritten', rels::int8[]));
    END IF;
    RETURN;
  END IF;

  BEGIN
    IF tg_event = 'sql_drop' THEN
      SELECT coalesce(array_agg(DISTINCT rel) FILTER (WHERE rel IS NOT NULL), '{}'),
        bool_or(object_type LIKE 'publication%') AND tg_tag NOT LIKE '% PUBLICATION'
      INTO named, publishing
      FROM pg_event_trigger_dropped_objects(), LATERAL (SELECT CASE
        WHEN object_type IN ('table', 'table column', 'foreign table', 'composite type column')
          THEN objid
        WHEN object_type = 'index' THEN (
          SELECT min(indrelid) FROM pg_index
          WHERE indexrelid = objid AND (indisprimary OR indisreplident)) END) found(rel)
      -- The end of ALTER TABLE names its table anyway.
      WHERE NOT is_temporary AND (tg_tag <> 'ALTER TABLE' OR object_type = 'table');
    ELSE
      SELECT coalesce(array_agg(objid) FILTER (WHERE classid = 'pg_class'::regclass
          AND object_type NOT IN ('index', 'sequence', 'materialized view')), '{}'),
        array_agg(objid) FILTER (WHERE classid = 'pg_type'::regclass),
        array_agg(objid) FILTER (WHERE command_tag = 'ALTER SCHEMA'),
        array_agg(objid) FILTER (WHERE command_tag = 'ALTER EXTENSION'),
        array_agg(objid) FILTER (WHERE command_tag = 'CREATE TABLE')
      INTO named, types, schemas, extensions, created
      FROM pg_event_trigger_ddl_commands()
      WHERE schema_name IS DISTINCT FROM 'pg_temp' AND command_tag <> 'COMMENT';
      publishing := tg_tag LIKE '% PUBLICATION';
    END IF;
    IF named = '{}' AND coalesce(types, schemas, extensions) IS NULL AND publishing IS NOT TRUE THEN
      RETURN;
    END IF;

    rels := gpool_tracking.changed_since(gpool_tracking.family_marks(named),
      CASE WHEN publishing THEN gpool_tracking.publication_marks() END, named);
    IF extensions IS NOT NULL OR schemas IS NOT NULL THEN
      rels := rels || gpool_tracking.tables_in(schemas) || ARRAY(
        SELECT objid FROM pg_depend WHERE refclassid = 'pg_extension'::regclass
          AND refobjid = ANY (extensions) AND classid = 'pg_class'::regclass);
      rels := rels || gpool_tracking.descendants(rels);
    END IF;
    types := types || ARRAY(SELECT reltype FROM pg_class WHERE oid = ANY (named));
    -- A partition that was dropped has its ancestors only in this view of the catalog.
    rels := rels || gpool_tracking.ancestors(rels) || gpool_tracking.users(
      types || ARRAY(SELECT reltype FROM pg_class WHERE oid = ANY (rels) AND reltype <> 0));

    IF EXISTS (
      SELECT FROM pg_class
      WHERE oid = ANY (rels) AND relkind = 'p' AND relnamespace <> gpool_tracking.schema_of(oid))
    THEN
      PERFORM gpool_tracking.refresh_senders();
    END IF;

    -- Version 1 noted a rewrite in a setting, and one may have been running during the upgrade.
    -- Anyone can set it, so it counts only for the tables of this command.
    IF current_setting('gpool_tracking.rewritten', true) <> '' THEN
      rewritten := ARRAY(
        SELECT unnest(current_setting('gpool_tracking.rewritten')::oid[])
        INTERSECT SELECT unnest(named || gpool_tracking.descendants(named)));
      messages := ARRAY(
        SELECT jsonb_build_object(
          'rewritten', (rewritten || gpool_tracking.ancestors(rewritten))::int8[])
        WHERE rewritten <> '{}');
    END IF;

    messages := messages || gpool_tracking.announcements(
      rels, named, created, gpool_tracking.descriptions(rels, NULL), pg_current_snapshot()::text);
    -- Row types are left out, or each change to an unpublished table would need a message.
    types := ARRAY(
      SELECT y.oid FROM pg_type y LEFT JOIN pg_class c ON c.oid = y.typrelid
      WHERE y.oid = ANY (types) AND (y.typtype = 'e' OR c.relkind = 'c'));
    IF types <> '{}' THEN
      messages := messages || gpool_tracking.respelled(types, gpool_tracking.spelling(types));
    END IF;
    PERFORM convert_to(messages::text, 'UTF8');  -- A database can hold bytes that are no text.
  EXCEPTION WHEN OTHERS THEN
    -- The command goes through, and subscribers ask for these tables to be announced later.
    messages := ARRAY[jsonb_build_object('doubtful', (named || rels)::int8[])];
  END;
  IF messages <> '{}' THEN
    PERFORM gpool_tracking.emit(VARIADIC messages);
  END IF;
END $$;
