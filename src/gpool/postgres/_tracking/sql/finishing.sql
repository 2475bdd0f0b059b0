-- Settings, privileges, and last of all the triggers themselves.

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
    FROM pg_proc WHERE pronamespace = 'gpool_tracking'::regnamespace
      AND (prosecdef OR proname LIKE 'next\_%')
    UNION ALL
    -- Default privileges may have granted any of this to anyone. A view that is populated already
    -- is version 1's secret, and keeps the grants that it was given.
    SELECT format('REVOKE ALL ON %s FROM %s', object, grantee) FROM (
      VALUES ('SCHEMA gpool_tracking'), ('ALL FUNCTIONS IN SCHEMA gpool_tracking')
      UNION ALL SELECT oid::regclass::text FROM pg_class
      WHERE relnamespace = 'gpool_tracking'::regnamespace AND (relkind = 'v' OR NOT relispopulated)
    ) objects(object), (
      SELECT 'PUBLIC' UNION SELECT grantee::regrole::text
      FROM pg_default_acl, aclexplode(defaclacl) WHERE grantee NOT IN (0, defaclrole)
        AND pg_get_userbyid(defaclrole) = current_user) grantees(grantee)
    UNION ALL
    -- On RDS and Aurora, members of this role may replicate. On a server that has superusers, a
    -- role of that name is trusted only if no ordinary role can hand it out.
    SELECT 'GRANT SELECT ON gpool_tracking.installation TO rds_replication' FROM pg_roles r
    WHERE rolname = 'rds_replication' AND (current_setting('is_superuser') = 'off' OR NOT EXISTS (
      SELECT FROM pg_auth_members JOIN pg_roles m ON m.oid = member
      WHERE roleid = r.oid AND admin_option AND NOT m.rolsuper))
    UNION ALL
    -- A refresh, unlike CREATE ... AS, writes rows that even older snapshots can see.
    SELECT format('REFRESH MATERIALIZED VIEW %s', oid::regclass) FROM pg_class
    WHERE relnamespace = 'gpool_tracking'::regnamespace AND NOT relispopulated
  LOOP
    EXECUTE command;
  END LOOP;
END $$;
GRANT USAGE ON SCHEMA gpool_tracking TO PUBLIC;
GRANT SELECT ON gpool_tracking.allowed_secret TO PUBLIC;
GRANT EXECUTE ON FUNCTION gpool_tracking.secret, gpool_tracking.look, gpool_tracking.request,
  gpool_tracking.recall, gpool_tracking.past_names TO PUBLIC;
COMMENT ON SCHEMA gpool_tracking IS 'gpool schema tracking, version 2';

-- ALWAYS, because session_replication_role = replica would otherwise silence them.
CREATE EVENT TRIGGER gpool_tracking_rewrite ON table_rewrite
  EXECUTE FUNCTION gpool_tracking.on_ddl();
ALTER EVENT TRIGGER gpool_tracking_rewrite ENABLE ALWAYS;
CREATE EVENT TRIGGER gpool_tracking_drop ON sql_drop EXECUTE FUNCTION gpool_tracking.on_ddl();
ALTER EVENT TRIGGER gpool_tracking_drop ENABLE ALWAYS;
CREATE EVENT TRIGGER gpool_tracking_end ON ddl_command_end
  EXECUTE FUNCTION gpool_tracking.on_ddl();
ALTER EVENT TRIGGER gpool_tracking_end ENABLE ALWAYS;
