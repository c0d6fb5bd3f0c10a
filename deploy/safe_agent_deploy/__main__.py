from safe_agent_deploy.cli.main import main

raise SystemExit(main())
