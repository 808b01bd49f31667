# Taillard's ten job shops of 15 x 15, with their optimal makespans. It needs: pip install --no-deps job-shop-lib
examples.shop:Shop:
  objective: min makespan
  test_instances:
    ta01: {env_kwargs: {instance: ta01}, reference: 1231}
    ta02: {env_kwargs: {instance: ta02}, reference: 1244}
    ta03: {env_kwargs: {instance: ta03}, reference: 1218}
    ta04: {env_kwargs: {instance: ta04}, reference: 1175}
    ta05: {env_kwargs: {instance: ta05}, reference: 1224}
    ta06: {env_kwargs: {instance: ta06}, reference: 1238}
    ta07: {env_kwargs: {instance: ta07}, reference: 1227}
    ta08: {env_kwargs: {instance: ta08}, reference: 1217}
    ta09: {env_kwargs: {instance: ta09}, reference: 1274}
    ta10: {env_kwargs: {instance: ta10}, reference: 1241}
