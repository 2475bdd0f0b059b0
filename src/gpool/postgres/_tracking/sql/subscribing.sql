-- What subscribers call, and what they keep here.

-- A role that may replicate can read every change anyway. Others need a grant on `installation`.
-- This is a view because a SECURITY DEFINER function cannot tell which role called it.
CREATE VIEW gpool_tracking.allowed_secret WITH (security_barrier) AS
SELECT * FROM gpool_tracking.installation
WHERE has_table_privilege('gpool_tracking.installation'::regclass, 'SELECT')
  OR EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND rolreplication);

CREATE FUNCTION gpool_tracking.secret() RETURNS SETOF gpool_tracking.allowed_secret
LANGUAGE sql STABLE AS 'TABLE gpool_tracking.allowed_secret';

CREATE FUNCTION gpool_tracking.look(rels oid[], publication name) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER AS $$
BEGIN
  RETURN gpool_tracking.descriptions(rels, publication);
END $$;

-- A materialized view cannot be written to, only refreshed. So each of the two below is defined as
-- its own rows with the present request applied, and the request is passed in a setting. Anyone
-- can set that, so it counts only if it was signed for this transaction. A role that can read the
-- secret is shut out in the same way as from forging messages: by revoking the right to emit them.
CREATE FUNCTION gpool_tracking.requested() RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  k record := gpool_tracking.keys();
  signed text := current_setting('gpool_tracking.request', true);
  body text := substr(signed, 65);
BEGIN
  IF left(signed, 64) = encode(sha256(k.outer_key || sha256(k.inner_key
      || convert_to('request ' || pg_current_xact_id() || body, 'UTF8'))), 'hex')
    AND EXISTS (
      SELECT FROM pg_proc WHERE proname = 'pg_logical_emit_message'
        AND pronamespace = 'pg_catalog'::regnamespace
        AND has_function_privilege(session_user, oid, 'EXECUTE'))
  THEN
    RETURN body;
  END IF;
  RETURN NULL;
END $$;

-- The names that each publication has had a table under.
CREATE FUNCTION gpool_tracking.next_names()
RETURNS TABLE (publication text, schema_name text, table_name text) LANGUAGE plpgsql AS $$
DECLARE
  request jsonb := gpool_tracking.requested();
BEGIN
  RETURN QUERY TABLE gpool_tracking.names
  UNION SELECT n ->> 0, n ->> 1, n ->> 2 FROM jsonb_array_elements(request -> 'names') n;
END $$;

CREATE MATERIALIZED VIEW gpool_tracking.names AS
SELECT * FROM gpool_tracking.next_names() WITH NO DATA;

-- What each slot's consumer has been told of its tables. A row is kept for a while without a slot,
-- since a first load creates that last. A slot on a standby cannot be seen, so its row is kept.
CREATE FUNCTION gpool_tracking.next_memories()
RETURNS TABLE (slot text, memory text, kept_until timestamptz) LANGUAGE plpgsql AS $$
DECLARE
  request jsonb := gpool_tracking.requested();
BEGIN
  RETURN QUERY SELECT * FROM gpool_tracking.memories m
  WHERE m.slot IS DISTINCT FROM request ->> 'slot' AND (m.kept_until > now()
    OR m.slot IN (SELECT slot_name FROM pg_replication_slots))
  UNION ALL SELECT request ->> 'slot', request ->> 'memory',
    CASE WHEN request -> 'on_standby' = 'true' THEN 'infinity' ELSE now() + interval '30 days' END
  WHERE request ->> 'memory' IS NOT NULL;
END $$;

CREATE MATERIALIZED VIEW gpool_tracking.memories AS
SELECT * FROM gpool_tracking.next_memories() WITH NO DATA;

-- A request may have `names` to add, a `slot` with its new `memory`, and tables to `announce`.
CREATE FUNCTION gpool_tracking.request(signed text) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET lock_timeout = '5s' AS $$
DECLARE
  request jsonb;
  rels oid[];
BEGIN
  PERFORM set_config('gpool_tracking.request', signed, true);
  request := gpool_tracking.requested();
  IF request IS NULL THEN
    RAISE insufficient_privilege USING MESSAGE = 'the request is not signed with the secret of '
      'schema tracking, or its role may not execute pg_logical_emit_message';
  END IF;
  IF request ? 'slot' THEN
    REFRESH MATERIALIZED VIEW gpool_tracking.memories;
  END IF;
  IF request ? 'names' THEN
    REFRESH MATERIALIZED VIEW gpool_tracking.names;
  END IF;
  IF request ? 'announce' THEN
    rels := ARRAY(SELECT jsonb_array_elements_text(request -> 'announce')::oid);
    IF EXISTS (SELECT FROM pg_class WHERE oid = ANY (rels) AND (relkind = 'p' OR relispartition))
    THEN
      PERFORM gpool_tracking.refresh_senders();  -- It may have been moved unseen.
    END IF;
    PERFORM gpool_tracking.emit(
      VARIADIC gpool_tracking.announcements(rels, rels, '{}', NULL, NULL));
  END IF;
END $$;

-- These two roll back what they read with, so that no caller can keep a view from being refreshed.
CREATE FUNCTION gpool_tracking.recall(slot text, OUT memory text) LANGUAGE plpgsql
SECURITY DEFINER AS $$
BEGIN
  memory := (SELECT m.memory FROM gpool_tracking.memories m WHERE m.slot = recall.slot);
  RAISE no_data_found;
EXCEPTION WHEN no_data_found THEN
END $$;

CREATE FUNCTION gpool_tracking.past_names(publication text, OUT names jsonb) LANGUAGE plpgsql
SECURITY DEFINER AS $$
BEGIN
  names := to_jsonb(ARRAY(
    SELECT jsonb_build_array(schema_name, table_name) FROM gpool_tracking.names n
    WHERE n.publication = past_names.publication));
  RAISE no_data_found;
EXCEPTION WHEN no_data_found THEN
END $$;
