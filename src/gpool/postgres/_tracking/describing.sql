-- The part of schema tracking that reads the catalog. `tracking.sql` includes it.

-- These two read pg_inherits, because the built-in functions would wait for locks.
CREATE FUNCTION gpool_tracking.descendants(rels oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE tree(rel) AS (
      SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY (rels)
      UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.rel)
    SELECT rel FROM tree ORDER BY 1);
END $$;

CREATE FUNCTION gpool_tracking.ancestors(rels oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE tree(rel) AS (
      SELECT inhparent FROM pg_inherits WHERE inhrelid = ANY (rels)
      UNION SELECT inhparent FROM tree JOIN pg_inherits ON inhrelid = tree.rel)
    SELECT rel FROM tree);
END $$;

-- The publications that include any of these tables without naming it.
CREATE FUNCTION gpool_tracking.broad_publications(rels oid[]) RETURNS oid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  pubs oid[] := ARRAY(SELECT oid FROM pg_publication WHERE puballtables AND rels <> '{}');
BEGIN
  IF current_setting('server_version_num')::int < 150000 THEN
    RETURN pubs;
  END IF;
  RETURN pubs || ARRAY(
    SELECT pnpubid FROM pg_class c JOIN pg_publication_namespace ON pnnspid = c.relnamespace
    WHERE c.oid = ANY (rels));
END $$;

-- All that decides which events a table has and what they look like. It is NULL for a table
-- that is neither published nor partitioned.
CREATE FUNCTION gpool_tracking.describe(rel oid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
  t record;
  above oid[] := '{}';
  broad oid[];
  own oid[];
  publications jsonb;
BEGIN
  SELECT nspname, relname, relkind, relispartition, relreplident INTO t
  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.oid = rel AND rel >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p'
    AND nspname <> 'gpool_tracking';
  IF NOT FOUND THEN
    RETURN NULL;
  END IF;
  IF t.relispartition THEN
    above := gpool_tracking.ancestors(ARRAY[rel]);
    above := gpool_tracking.broad_publications(above)
      || ARRAY(SELECT prpubid FROM pg_publication_rel WHERE prrelid = ANY (above));
  END IF;
  broad := gpool_tracking.broad_publications(ARRAY[rel]);
  own := broad || ARRAY(SELECT prpubid FROM pg_publication_rel WHERE prrelid = rel);

  -- Rows are read as JSON where their columns differ between server versions.
  SELECT jsonb_object_agg(p.pubname, jsonb_build_object(
    'columns', r.found ->> 'prattrs',
    'generated', to_jsonb(p) ->> 'pubgencols',
    'filter', CASE WHEN p.oid <> ALL (broad) THEN
      hashtextextended(regexp_replace(r.found ->> 'prqual', ':location -?[0-9]+', '', 'g'), 0) END))
  INTO publications
  FROM pg_publication p LEFT JOIN LATERAL (
    SELECT to_jsonb(m) FROM pg_publication_rel m WHERE m.prrelid = rel AND m.prpubid = p.oid
  ) r(found) ON true
  WHERE p.oid = ANY (own || above)
    AND CASE WHEN p.pubviaroot THEN p.oid <> ALL (above) ELSE t.relkind = 'r' END;
  IF publications IS NULL AND t.relkind = 'r' THEN
    RETURN NULL;
  END IF;

  RETURN jsonb_build_object(
    'schema', t.nspname,
    'table', t.relname,
    'publications', coalesce(publications, '{}'),
    'lists_generated', current_setting('server_version_num')::int >= 180000,
    'partitions', CASE t.relkind
      WHEN 'p' THEN gpool_tracking.descendants(ARRAY[rel])::int8[] ELSE '{}' END,
    'primary_key', coalesce(
      (SELECT conkey FROM pg_constraint WHERE conrelid = rel AND contype = 'p'), '{}'),
    'columns', ARRAY(
      SELECT jsonb_build_array(attnum, attname, atttypid::int8, atttypmod,
        t.relreplident = 'f' OR EXISTS (
          SELECT FROM pg_index i WHERE i.indrelid = rel AND i.indimmediate
            AND CASE t.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
            AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])),
        format_type(atttypid, atttypmod), attgenerated::text)
      FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
    -- What can change the text of stored values: enum labels, and the fields of composites.
    'spelling', (
      WITH RECURSIVE used(type) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = rel AND atttypid >= 16384
        UNION
        SELECT part FROM used JOIN pg_type y ON y.oid = used.type, LATERAL (
          VALUES (y.typelem), (y.typbasetype)
          UNION ALL SELECT rngsubtype FROM pg_range WHERE y.oid IN (rngtypid, rngmultitypid)
          UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = y.typrelid) parts(part)
        WHERE part >= 16384)
      SELECT coalesce(jsonb_object_agg(what, how), '{}') FROM (
        SELECT 'label ' || e.oid, e.enumlabel::text FROM used JOIN pg_enum e ON enumtypid = type
        UNION ALL
        SELECT 'fields ' || type, ARRAY(
          SELECT attnum FROM pg_attribute
          WHERE attrelid = y.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY 1)::text
        FROM used JOIN pg_type y ON y.oid = type AND y.typrelid <> 0) spellings(what, how)));
END $$;
