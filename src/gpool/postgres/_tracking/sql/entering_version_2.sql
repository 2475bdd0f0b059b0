-- The second half of an upgrade.

PERFORM gpool_tracking.emit(jsonb_build_object('baseline', baseline));
PERFORM gpool_tracking.request(encode(sha256(outer_key || sha256(inner_key
  || convert_to('request ' || pg_current_xact_id() || body, 'UTF8'))), 'hex') || body)
FROM gpool_tracking.installation, concat(jsonb_build_object('names', past_names)) body;
