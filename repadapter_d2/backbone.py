"""The registered backbone builders."""
