-- These functions read the catalog. All are STABLE, so each sees it as its caller does.

-- These two read pg_inherits, because the built-in functions would wait for locks.
CREATE FUNCTION gpool_tracking.descendants(rels oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE tree(rel) AS (
      SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY (rels) AND NOT inhdetachpending
      UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = rel AND NOT inhdetachpending)
    SELECT rel FROM tree);
END $$;

CREATE FUNCTION gpool_tracking.ancestors(rels oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE tree(rel) AS (
      SELECT inhparent FROM pg_inherits WHERE inhrelid = ANY (rels)
      UNION SELECT inhparent FROM tree JOIN pg_inherits ON inhrelid = tree.rel)
    SELECT rel FROM tree);
END $$;

-- The partitions of a table, at any depth, that the stream has rows from.
CREATE FUNCTION gpool_tracking.partitions(rel oid) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
DECLARE
  below oid[] := gpool_tracking.descendants(ARRAY[rel]);
BEGIN
  RETURN ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (below) AND relpersistence = 'p');
END $$;

-- The tables in some schemas. The OID 0 stands for every schema.
CREATE FUNCTION gpool_tracking.tables_in(schemas oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    SELECT oid FROM pg_class WHERE schemas <> '{}' AND oid >= 16384 AND relkind IN ('r', 'p')
      AND (0 = ANY (schemas) OR relnamespace = ANY (schemas)));
END $$;

-- The schemas that publications include whole, again with 0 for every schema.
CREATE FUNCTION gpool_tracking.published_schemas() RETURNS TABLE (pub oid, nsp oid)
LANGUAGE plpgsql STABLE ROWS 3 AS $$
BEGIN
  RETURN QUERY SELECT oid, 0::oid FROM pg_publication WHERE puballtables;
  IF current_setting('server_version_num')::int >= 150000 THEN
    RETURN QUERY SELECT pnpubid, pnnspid FROM pg_publication_namespace;
  END IF;
END $$;

-- Some types, and all the types that they are made of.
CREATE FUNCTION gpool_tracking.parts(types oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN ARRAY(
    WITH RECURSIVE used(type) AS (
      SELECT unnest(types)
      UNION
      SELECT part FROM used JOIN pg_type y ON y.oid = used.type, LATERAL (
        VALUES (y.typelem), (y.typbasetype)
        UNION ALL SELECT rngsubtype FROM pg_range WHERE y.oid IN (rngtypid, rngmultitypid)
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = y.typrelid AND attnum > 0
      ) parts(part) WHERE part <> 0)
    SELECT type FROM used);
END $$;

-- What decides the text of these types' stored values: enum labels, and the fields of composites.
CREATE FUNCTION gpool_tracking.spelling(types oid[]) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT coalesce(jsonb_object_agg(what, how), '{}') FROM (
    SELECT 'label ' || oid, enumlabel::text FROM pg_enum WHERE enumtypid = ANY (types)
    UNION ALL
    SELECT 'fields ' || oid, ARRAY(
      SELECT attnum FROM pg_attribute
      WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY 1)::text
    FROM pg_type WHERE oid = ANY (types) AND oid >= 16384 AND typrelid <> 0) spellings(what, how));
END $$;

-- For each of these tables that is published: its publications, and what each sends of it.
CREATE FUNCTION gpool_tracking.memberships(rels oid[], publication name)
RETURNS TABLE (rel oid, publications jsonb) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
  RETURN QUERY
  WITH RECURSIVE lineage(rel, kind, member, nsp, is_partition) AS (
    SELECT oid, relkind, oid, relnamespace, relispartition FROM pg_class
    WHERE oid = ANY (rels) AND oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p'
    UNION ALL
    SELECT rel, kind, c.oid, c.relnamespace, c.relispartition FROM lineage
    JOIN pg_inherits ON inhrelid = member AND is_partition JOIN pg_class c ON c.oid = inhparent
  ), whole AS MATERIALIZED (
    SELECT * FROM gpool_tracking.published_schemas()
  ), covered AS (
    SELECT rel, kind, pub, bool_or(member <> rel) AS from_above,
      bool_or(member = rel AND by_schema) AS by_schema
    FROM lineage, LATERAL (
      SELECT prpubid, false FROM pg_publication_rel WHERE prrelid = member
      UNION ALL SELECT pub, true FROM whole WHERE whole.nsp IN (0, lineage.nsp)
    ) found(pub, by_schema) GROUP BY 1, 2, 3)
  -- Rows are read as JSON where their columns differ between server versions.
  SELECT rel, jsonb_object_agg(p.pubname, jsonb_build_object(
    'columns', listing ->> 'prattrs',
    'generated', to_jsonb(p) ->> 'pubgencols',
    'filter', CASE WHEN NOT by_schema THEN
      hashtextextended(regexp_replace(listing ->> 'prqual', ':location -?[0-9]+', '', 'g'), 0) END))
  FROM covered JOIN pg_publication p ON p.oid = pub LEFT JOIN LATERAL (
    SELECT to_jsonb(m) FROM pg_publication_rel m WHERE prrelid = rel AND prpubid = pub LIMIT 1
  ) r(listing) ON true
  WHERE p.pubname = coalesce(publication, p.pubname)
    AND CASE WHEN p.pubviaroot THEN NOT from_above ELSE kind = 'r' END
  GROUP BY rel;
END $$;

-- Under the OID of each table that is published, all that decides which events it has and what
-- they look like. NULL stands for every table, or for every publication.
CREATE FUNCTION gpool_tracking.descriptions(rels oid[], publication name) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
  rels := coalesce(rels, gpool_tracking.tables_in('{0}'));
  RETURN (SELECT coalesce(jsonb_object_agg(rel, jsonb_build_object(
    'schema', (SELECT nspname FROM pg_namespace WHERE oid = t.relnamespace),
    'table', t.relname,
    'publications', publications,
    'lists_generated', current_setting('server_version_num')::int >= 180000,
    -- A list could be very long. Two sets of OIDs have the same sum of fifth powers only by a
    -- freak, and a subscriber can add a new partition to the sum.
    'partitions', CASE WHEN t.relkind <> 'p' THEN 0 ELSE (
      SELECT coalesce(sum(n * n * n * n * n), 0)
      FROM unnest(gpool_tracking.partitions(rel)::int8[]::numeric[]) n) END,
    'primary_key', coalesce(
      (SELECT conkey FROM pg_constraint WHERE conrelid = rel AND contype = 'p'), '{}'),
    'columns', coalesce(a.columns, '[]'),
    'spelling', CASE WHEN a.custom_types IS NULL THEN '{}'
      ELSE gpool_tracking.spelling(gpool_tracking.parts(a.custom_types)) END)), '{}')
  FROM gpool_tracking.memberships(rels, publication) JOIN pg_class t ON t.oid = rel
  LEFT JOIN LATERAL (
    SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = rel AND indimmediate
      AND CASE t.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END LIMIT 1
  ) i(identity) ON true, LATERAL (
    SELECT array_agg(atttypid) FILTER (WHERE atttypid >= 16384) AS custom_types,
      jsonb_agg(jsonb_build_array(attnum, attname, atttypid::int8, atttypmod,
        t.relreplident = 'f' OR attnum = ANY (coalesce(identity, '{}')),
        format_type(atttypid, atttypmod), attgenerated::text) ORDER BY attnum) AS columns
    FROM pg_attribute WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped) a);
END $$;

-- The columns, other than those numbered in `existed`, in which older rows have a value that they
-- do not store. Each comes with that value's text and its base type, or with NULL if the text is
-- in doubt. These settings are those of a subscriber's link.
CREATE FUNCTION gpool_tracking.fills(rel oid, existed int2[]) RETURNS jsonb LANGUAGE plpgsql STABLE
SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3
SET bytea_output = hex SET TimeZone = UTC AS $$
DECLARE
  stores oid[];
BEGIN
  IF NOT EXISTS (
    SELECT FROM pg_attribute
    WHERE attrelid = rel AND attnum > 0 AND NOT attisdropped AND attnum <> ALL (existed)
  ) THEN
    RETURN '{}';
  END IF;
  stores := (SELECT CASE relkind WHEN 'p' THEN gpool_tracking.descendants(ARRAY[rel])
    ELSE ARRAY[rel] END FROM pg_class WHERE oid = rel);
  stores := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (stores) AND relkind <> 'p');
  RETURN (SELECT coalesce(jsonb_object_agg(a.attname, CASE WHEN agreed AND NOT EXISTS (
      -- The text of these depends on the reader's locale or search path, or on other objects.
      SELECT FROM pg_type WHERE oid = ANY (gpool_tracking.parts(ARRAY[a.atttypid]))
        AND oid < 16384 AND typname ~ '^(reg|money$|aclitem$)'
    ) THEN jsonb_build_array(value, (
      WITH RECURSIVE under(oid) AS (
        SELECT typbasetype FROM pg_type WHERE oid = a.atttypid
        UNION ALL SELECT typbasetype FROM pg_type JOIN under USING (oid))
      SELECT coalesce(max(oid::int8), 0) FROM under WHERE oid < 10000)) END), '{}')
  FROM pg_attribute a, LATERAL (
    SELECT bool_or(atthasmissing), bool_and(atthasmissing) AND count(DISTINCT value) = 1, min(value)
    FROM pg_attribute, array_to_string(attmissingval, '') value
    WHERE attrelid = ANY (stores) AND attname = a.attname) found(filled, agreed, value)
  WHERE a.attrelid = rel AND a.attnum > 0 AND NOT a.attisdropped AND a.attnum <> ALL (existed)
    AND filled);
END $$;
