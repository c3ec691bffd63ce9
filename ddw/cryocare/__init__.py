"""ddw in the place of cryoCARE, for RELION 5, the CCP-EM pipeliner and Scipion."""
